"""The shapes of replies, for `/openapi.json` alone: no reply is built or checked with them."""
