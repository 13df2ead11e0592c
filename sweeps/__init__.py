"""Checks over whole collections of operators or models, too long for the test suite."""
