"""The sizes and colours that the parts of a grid share."""

BORDER, TITLE = 4, 16  # px
GIVEN, BACKGROUND, INK = "#f09614", "#282828", "#dddddd"
