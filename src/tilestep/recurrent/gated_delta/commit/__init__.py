"""Leaving speculation: the accepted token's states become those of column 0's line."""
