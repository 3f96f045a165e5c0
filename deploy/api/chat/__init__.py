"""What the chat APIs share. Responses and Messages requests are translated to a chat request."""
