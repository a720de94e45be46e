"""What one request, and all together, may ask of the server. Each limit is above what real clients send."""

BODY_BYTES = 16 << 20
BODY_SECONDS = 60  # to send it
UNREAD_SECONDS = 60  # for which a client may take none of its answer
SCHEMA_BYTES = 256 << 10
DEPTH = 100  # of a schema, a call's arguments or a template's option
REQUESTS = 256  # that run or wait
CHOICES = 256  # a request's prompts, times its n
INPUTS = 2048  # to embed, classify or rerank
STOP_STRINGS = 64
TOP_LOGPROBS = 20
