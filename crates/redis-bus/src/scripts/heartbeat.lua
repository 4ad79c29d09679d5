-- Keeps this replica's entries from being reclaimed.

refresh_heartbeat()
