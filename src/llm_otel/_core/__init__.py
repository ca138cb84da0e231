"""What every integration shares: the request record, its timing, patching and the guard."""
