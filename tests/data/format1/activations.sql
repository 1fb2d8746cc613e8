BEGIN TRANSACTION;
CREATE TABLE accepted (
        serial INTEGER PRIMARY KEY, node INTEGER NOT NULL, salt INTEGER NOT NULL,
        source INTEGER NOT NULL, accepted_epoch_ms INTEGER NOT NULL,
        mark_slot INTEGER, payload BLOB
    );
INSERT INTO "accepted" VALUES(1798208812521281,2938887137,3495394813,4,1798208812562,0,X'7B7D');
CREATE TABLE records (
        position INTEGER PRIMARY KEY,
        serial INTEGER NOT NULL UNIQUE, node INTEGER NOT NULL, salt INTEGER NOT NULL,
        source INTEGER NOT NULL, cause TEXT, status INTEGER NOT NULL,
        start_epoch_ms INTEGER NOT NULL, duration_ms INTEGER NOT NULL, wait_ms INTEGER NOT NULL,
        init_ms INTEGER, timed_out INTEGER NOT NULL, result BLOB NOT NULL, logs TEXT NOT NULL
    );
INSERT INTO "records" VALUES(1,1798208812521278,2938887137,3504149645,3,NULL,0,1798208812539,6,13,NULL,0,X'7B2268656C6C6F223A22416461227D','["000663761d80973faf2bdbe1454e7a00","000663761d809740af2bdbe191a53482"]');
INSERT INTO "records" VALUES(2,1798208812521279,2938887137,1162770944,1,'000663761d80973eaf2bdbe1d0dd148d',0,1798208812546,3,6,3,0,X'7B2268656C6C6F223A22416461227D','["2026-12-25T14:26:52.549424Z stdout: hi"]');
INSERT INTO "records" VALUES(3,1798208812521280,2938887137,2443523202,2,'000663761d80973eaf2bdbe1d0dd148d',0,1798208812556,2,6,2,0,X'7B2268656C6C6F223A22416461227D','[]');
CREATE TABLE sources (
        id INTEGER PRIMARY KEY, namespace TEXT NOT NULL, name TEXT NOT NULL,
        version TEXT NOT NULL, annotations TEXT NOT NULL,
        UNIQUE (namespace, name, version, annotations)
    );
INSERT INTO "sources" VALUES(1,'guest','greet','0.0.1','{"key":"path","value":"guest/greet"},{"key":"kind","value":"python:3"},{"key":"limits","value":{"timeout":900,"memory":256,"logs":10,"concurrency":1}}');
INSERT INTO "sources" VALUES(2,'guest','zipped','0.0.1','{"key":"path","value":"guest/zipped"},{"key":"kind","value":"python:3"},{"key":"limits","value":{"timeout":60000,"memory":256,"logs":10,"concurrency":1}}');
INSERT INTO "sources" VALUES(3,'guest','chain','0.0.1','{"key":"path","value":"guest/chain"},{"key":"kind","value":"sequence"},{"key":"limits","value":{"timeout":60000,"memory":256,"logs":10,"concurrency":1}}');
INSERT INTO "sources" VALUES(4,'guest','slow','0.0.1','{"key":"path","value":"guest/slow"},{"key":"kind","value":"python:3"},{"key":"limits","value":{"timeout":60000,"memory":256,"logs":10,"concurrency":1}}');
CREATE INDEX records_by_source ON records (source, serial);
COMMIT;
PRAGMA user_version = 1;
