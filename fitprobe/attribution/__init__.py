"""Static analysis of the user's source, from a retainer to the line that stores into it."""
