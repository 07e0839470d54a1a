-- A store's file in format 1. Every release must open it, so never edit it.
PRAGMA application_id = 1279484259;
PRAGMA user_version = 1;
CREATE TABLE records (name TEXT PRIMARY KEY, value BLOB NOT NULL, expires REAL NOT NULL);
CREATE INDEX records_by_expiry ON records (expires);
CREATE TABLE secret (id INTEGER PRIMARY KEY CHECK (id = 1), value BLOB NOT NULL);
CREATE TABLE counters (name TEXT PRIMARY KEY, total INTEGER NOT NULL, expires REAL NOT NULL);
CREATE INDEX counters_by_expiry ON counters (expires);
INSERT INTO counters VALUES ('spent', 7, 4e9);
INSERT INTO records VALUES ('sample:7bb92d80:6b6579', x'93920791a161cb41edcd650000000001', 4e9);
INSERT INTO records VALUES ('counts:00000000:6b6579', x'c1', 4e9);
INSERT INTO secret VALUES (1, x'000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f');
