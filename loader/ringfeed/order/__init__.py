"""Which row comes when. Pure arithmetic, which saved states rely on."""
