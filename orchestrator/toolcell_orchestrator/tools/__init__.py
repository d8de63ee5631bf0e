"""Offers tools to the model and runs its calls, in the runtime or in this process."""
