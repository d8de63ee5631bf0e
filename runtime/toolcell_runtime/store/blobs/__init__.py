"""The blob store, which holds the contents of files: in chunks, encrypted, and shared by content.

A blob is the bytes of a set of files, one after another. Their names, sizes and hashes are kept by
whatever names the blob, such as a call's body.
"""
