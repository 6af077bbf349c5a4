"""What requests hold between steps, each kind behind one lifecycle."""
