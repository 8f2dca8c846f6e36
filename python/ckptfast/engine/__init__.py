"""Save, load, restore and verify. The only caller of the native extension."""
