"""`robomill ls`, `show`, `why` and `diff`. None of them changes an artifact, link or receipt."""
