"""Optimizers, schedules, clipping and EMA."""
