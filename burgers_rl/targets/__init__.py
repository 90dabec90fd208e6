"""From what the user names to what a command works on: controllers, a task and cases."""
