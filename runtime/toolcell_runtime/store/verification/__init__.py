"""Checks that a store or an export has not been changed. It needs no running runtime."""
