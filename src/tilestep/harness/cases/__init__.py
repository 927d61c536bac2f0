"""The cases that tests, `check`, `bench` and `tune` share."""
