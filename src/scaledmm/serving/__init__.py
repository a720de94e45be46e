"""An HTTP server for a compiled model, in OpenAI's protocol. It needs only the runtime."""
