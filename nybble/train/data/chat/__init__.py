"""Turns chats and completions into examples, in which only the answers are learnt."""
