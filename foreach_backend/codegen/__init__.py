"""From a body to source text. No name or path of the user's ever appears in it."""
