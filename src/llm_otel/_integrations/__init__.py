"""One package per library. Each reads its library and fills request records."""
