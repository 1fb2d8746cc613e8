//! An activation record as the API writes it.
//!
//! It is put together from pieces because this is on the warm path, and because the result must go
//! out byte for byte. Names and versions have been checked, and need no escaping.

use faas_types::activation::{Record, Status};

struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    fn field(&mut self, before: &str, value: impl AsRef<[u8]>) -> &mut Self {
        self.0.extend_from_slice(before.as_bytes());
        self.0.extend_from_slice(value.as_ref());
        self
    }

    fn number(&mut self, before: &str, value: u64) -> &mut Self {
        self.field(before, itoa::Buffer::new().format(value))
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.field(text, "")
    }
}

/// Without `in_full`, the response and the logs are left out.
pub(super) fn write(into: &mut Vec<u8>, record: &Record<'_>, in_full: bool) {
    let mut out = Writer(into);
    out.field(r#"{"activationId":""#, record.id.to_hex())
        .field(r#"","namespace":""#, record.namespace)
        .field(r#"","subject":""#, record.namespace)
        .field(r#"","name":""#, record.name.rsplit('/').next().unwrap_or_default())
        .field(r#"","version":""#, record.version);
    if let Some(cause) = record.cause {
        out.field(r#"","cause":""#, cause.to_hex());
    }
    out.number(r#"","publish":false,"start":"#, record.start_epoch_ms)
        .number(r#","end":"#, record.start_epoch_ms + record.duration_ms)
        .number(r#","duration":"#, record.duration_ms)
        .number(r#","statusCode":"#, record.status as u64)
        .field(r#","annotations":["#, record.annotations)
        .number(r#",{"key":"waitTime","value":"#, record.wait_ms)
        .field(r#"},{"key":"timeout","value":"#, boolean(record.timed_out));
    if let Some(init_ms) = record.init_ms {
        out.number(r#"},{"key":"initTime","value":"#, init_ms);
    }
    if record.cause.is_some() {
        out.text(r#"},{"key":"causedBy","value":"sequence""#);
    }
    out.text("}]");
    if in_full {
        out.field(r#","logs":"#, record.logs).text(r#","response":"#);
        write_response(out.0, record);
    }
    out.text("}");
}

pub(super) fn write_response(into: &mut Vec<u8>, record: &Record<'_>) {
    Writer(into)
        .field(r#"{"status":""#, record.status.text())
        .field(r#"","success":"#, boolean(record.status == Status::Success))
        .number(r#","size":"#, record.result.len() as u64)
        .field(r#","result":"#, record.result)
        .text("}");
}

pub(super) fn write_logs(into: &mut Vec<u8>, record: &Record<'_>) {
    Writer(into).field(r#"{"logs":"#, record.logs).text("}");
}

fn boolean(value: bool) -> &'static str {
    if value { "true" } else { "false" }
}
