-- For the key of a sign-in to the dashboard.
ALTER TABLE api_keys ADD COLUMN expires_at INTEGER;
