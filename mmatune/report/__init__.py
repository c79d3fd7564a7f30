"""Output for people, through rich. Text from users and tools is never read as markup."""
