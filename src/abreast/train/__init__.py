"""Only a name that stored models refer to."""
