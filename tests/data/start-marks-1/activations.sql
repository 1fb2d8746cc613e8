BEGIN TRANSACTION;
CREATE TABLE accepted (
        serial INTEGER PRIMARY KEY, node INTEGER NOT NULL, salt INTEGER NOT NULL,
        source INTEGER NOT NULL, accepted_epoch_ms INTEGER NOT NULL,
        mark_slot INTEGER, payload BLOB
    , resumes BLOB);
INSERT INTO "accepted" VALUES(1798921471480976,3398926610,1837638523,1,1798921471505,0,X'7B227365636F6E6473223A2035307D',NULL);
INSERT INTO "accepted" VALUES(1798921471480977,3398926610,1390697481,1,1798921473518,1,X'7B227365636F6E6473223A20307D',NULL);
CREATE TABLE progress (
        serial INTEGER NOT NULL, position TEXT NOT NULL, fingerprint INTEGER NOT NULL,
        id TEXT NOT NULL, status INTEGER NOT NULL, result BLOB NOT NULL,
        duration_ms INTEGER NOT NULL, is_listed INTEGER NOT NULL,
        PRIMARY KEY (serial, position)
    );
CREATE TABLE records (
        position INTEGER PRIMARY KEY,
        serial INTEGER NOT NULL UNIQUE, node INTEGER NOT NULL, salt INTEGER NOT NULL,
        source INTEGER NOT NULL, cause TEXT, status INTEGER NOT NULL,
        start_epoch_ms INTEGER NOT NULL, duration_ms INTEGER NOT NULL, wait_ms INTEGER NOT NULL,
        init_ms INTEGER, timed_out INTEGER NOT NULL, result BLOB NOT NULL, logs TEXT NOT NULL
    );
CREATE TABLE sources (
        id INTEGER PRIMARY KEY, namespace TEXT NOT NULL, name TEXT NOT NULL,
        version TEXT NOT NULL, annotations TEXT NOT NULL,
        UNIQUE (namespace, name, version, annotations)
    );
INSERT INTO "sources" VALUES(1,'guest','nap','0.0.1','{"key":"path","value":"guest/nap"},{"key":"kind","value":"python:3"},{"key":"limits","value":{"timeout":60000,"memory":256,"logs":10,"concurrency":1}}');
CREATE INDEX records_by_source ON records (source, serial);
COMMIT;
PRAGMA user_version = 2;
