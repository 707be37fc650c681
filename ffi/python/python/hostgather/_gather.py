from ._arguments import plain_ids as plain_ids
