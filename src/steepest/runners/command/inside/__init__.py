"""What runs in each Python process that the user's command starts. It imports torch only once the script has."""
