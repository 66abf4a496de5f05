"""From a row to its tokens, and which of them are learned. Only `finetune` has this."""
