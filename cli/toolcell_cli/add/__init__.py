"""The importers of `toolcell add`, one module each, and the steps that they share."""
