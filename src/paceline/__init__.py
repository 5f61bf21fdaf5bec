"""Paceline trains and evaluates robot policies on one process or many."""
