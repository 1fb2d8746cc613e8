//! The finished steps of workflows that resume.

/// `resumes` is the payload of an invocation that goes on after a crash.
pub(super) const TABLE: &str = "
    ALTER TABLE accepted ADD COLUMN resumes BLOB;
    CREATE TABLE progress (
        serial INTEGER NOT NULL, position TEXT NOT NULL, fingerprint INTEGER NOT NULL,
        id TEXT NOT NULL, status INTEGER NOT NULL, result BLOB NOT NULL,
        duration_ms INTEGER NOT NULL, is_listed INTEGER NOT NULL,
        PRIMARY KEY (serial, position)
    );
";
