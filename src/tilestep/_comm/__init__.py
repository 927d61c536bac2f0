"""Communication between ranks: process groups, and memory that their ranks share."""
