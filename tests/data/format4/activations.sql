BEGIN TRANSACTION;
CREATE TABLE accepted (
        serial INTEGER PRIMARY KEY, node INTEGER NOT NULL, salt INTEGER NOT NULL,
        source INTEGER NOT NULL, accepted_epoch_ms INTEGER NOT NULL,
        mark_slot INTEGER, payload BLOB
    , resumes BLOB);
INSERT INTO "accepted" VALUES(1798516469910228,1540266231,1016134419,5,1798516469923,NULL,NULL,X'7B22756E74696C223A20313739383531363437327D');
CREATE TABLE progress (
        serial INTEGER NOT NULL, position TEXT NOT NULL, fingerprint INTEGER NOT NULL,
        id TEXT NOT NULL, status INTEGER NOT NULL, result BLOB NOT NULL,
        duration_ms INTEGER NOT NULL, is_listed INTEGER NOT NULL,
        PRIMARY KEY (serial, position)
    );
INSERT INTO "progress" VALUES(1798516469910228,'1',-4927594398343106452,'000663bdbf4fcad65bce98f74acd5930',0,X'7B22756E74696C223A313739383531363437322C22647261776E223A302E393937313333383232393738343537337D',4,1);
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
INSERT INTO "records" VALUES(4,1798208812521281,2938887137,3495394813,4,NULL,3,1798208812562,0,0,NULL,0,X'7B226572726F72223A22546865206E6F64652073746F70706564206166746572207468697320696E766F636174696F6E206D6179206861766520737461727465642C20736F20697420776173206E6F742072756E20616761696E2E227D','[]');
INSERT INTO "records" VALUES(5,1798516469910230,1540266231,1254971696,6,'000663bdbf4fcad45bce98f73c90fb13',0,1798516469935,4,11,4,0,X'7B22756E74696C223A313739383531363437322C22647261776E223A302E393937313333383232393738343537337D','[]');
CREATE TABLE sources (
        id INTEGER PRIMARY KEY, namespace TEXT NOT NULL, name TEXT NOT NULL,
        version TEXT NOT NULL, annotations TEXT NOT NULL,
        UNIQUE (namespace, name, version, annotations)
    );
INSERT INTO "sources" VALUES(1,'guest','greet','0.0.1','{"key":"path","value":"guest/greet"},{"key":"kind","value":"python:3"},{"key":"limits","value":{"timeout":900,"memory":256,"logs":10,"concurrency":1}}');
INSERT INTO "sources" VALUES(2,'guest','zipped','0.0.1','{"key":"path","value":"guest/zipped"},{"key":"kind","value":"python:3"},{"key":"limits","value":{"timeout":60000,"memory":256,"logs":10,"concurrency":1}}');
INSERT INTO "sources" VALUES(3,'guest','chain','0.0.1','{"key":"path","value":"guest/chain"},{"key":"kind","value":"sequence"},{"key":"limits","value":{"timeout":60000,"memory":256,"logs":10,"concurrency":1}}');
INSERT INTO "sources" VALUES(4,'guest','slow','0.0.1','{"key":"path","value":"guest/slow"},{"key":"kind","value":"python:3"},{"key":"limits","value":{"timeout":60000,"memory":256,"logs":10,"concurrency":1}}');
INSERT INTO "sources" VALUES(5,'team','flow','0.0.1','{"key":"path","value":"team/flow"},{"key":"kind","value":"sequence"},{"key":"limits","value":{"timeout":60000,"memory":256,"logs":10,"concurrency":1}},{"key":"conductor","value":true}');
INSERT INTO "sources" VALUES(6,'team','draw','0.0.1','{"key":"path","value":"team/draw"},{"key":"kind","value":"python:3"},{"key":"limits","value":{"timeout":60000,"memory":256,"logs":10,"concurrency":1}}');
CREATE INDEX records_by_source ON records (source, serial);
COMMIT;
PRAGMA user_version = 2;
