"""Drop-in replacements for the distributed helpers of other projects."""
