"""The Harmony format of gpt-oss, in which a reply is a series of messages, each on a channel."""
