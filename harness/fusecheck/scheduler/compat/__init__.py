"""What the scheduler needs to know about torch's private classes and releases."""
