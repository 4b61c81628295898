"""The claims of the paper and the poster, and the rule that judges them by our records."""
