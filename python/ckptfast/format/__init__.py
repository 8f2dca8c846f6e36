"""The bytes of a checkpoint: schema, validation, and recognising foreign files."""
