"""What a run keeps on disk, so that a crash costs no finished work."""
