"""The vision-language-action family: pi0.5."""
