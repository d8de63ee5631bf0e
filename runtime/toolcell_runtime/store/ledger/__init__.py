"""Records calls, and reads them back."""
