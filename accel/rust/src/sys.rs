//! manxflow.h.

use std::ffi::{c_char, c_int, c_void};

pub(crate) type Handle = *mut c_void;
pub(crate) type Words = *const *const c_char;

#[repr(C)]
pub(crate) struct Error {
    pub(crate) status: c_int,
    pub(crate) text: [u8; 508],
}

/// Where a request came from. Passing it back makes `send` and `rpc-reply` answer that request.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Origin {
    connection: u64,
    tag: u32,
    call: u32,
}

#[repr(C)]
pub(crate) struct Outcome {
    pub(crate) status: c_int,
    pub(crate) is_message: bool,
    pub(crate) is_late: bool,
    pub(crate) tenant: u32,
    pub(crate) data: *const u8,
    pub(crate) size: usize,
    pub(crate) error: *const c_char,
    pub(crate) method: *const c_char,
    pub(crate) context: *mut c_void,
    pub(crate) origin: Origin,
}

#[repr(C)]
pub(crate) struct Request {
    pub(crate) data: *const u8,
    pub(crate) size: usize,
    pub(crate) context: *mut c_void,
    pub(crate) is_message: bool,
    pub(crate) priority: u8,
    pub(crate) tenant: u32,
    pub(crate) queue: u32,
    pub(crate) deadline_us: u32,
    pub(crate) max_bytes: usize,
    pub(crate) method: *const c_char,
    pub(crate) origin: Origin,
    pub(crate) destination: *mut c_void,
    pub(crate) destination_size: usize,
    pub(crate) done: Option<unsafe extern "C" fn(*mut Outcome)>,
    pub(crate) reserved: [u64; 4],
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Value {
    pub(crate) kind: c_int,
    pub(crate) bits: u64,
    pub(crate) data: *const u8,
}

unsafe extern "C" {
    pub(crate) fn manxflow_open(settings: Words, error: *mut Error) -> Handle;
    pub(crate) fn manxflow_close(flow: Handle);
    pub(crate) fn manxflow_set_key(
        flow: Handle,
        tenant: u32,
        name: *const c_char,
        key: *const u8,
        size: usize,
        error: *mut Error,
    ) -> c_int;
    pub(crate) fn manxflow_set_limit(flow: Handle, tenant: u32, requests: u32) -> c_int;
    pub(crate) fn manxflow_report(flow: Handle) -> *mut c_char;
    pub(crate) fn manxflow_define(
        flow: Handle,
        name: *const c_char,
        steps: *const Words,
        error: *mut Error,
    ) -> Handle;
    pub(crate) fn manxflow_load(flow: Handle, path: *const c_char, error: *mut Error) -> Handle;
    pub(crate) fn manxflow_find(flow: Handle, name: *const c_char, error: *mut Error) -> Handle;
    pub(crate) fn manxflow_name_at(flow: Handle, index: usize) -> *const c_char;
    pub(crate) fn manxflow_trace_name(trace: Handle) -> *const c_char;
    pub(crate) fn manxflow_trace_takes_message(trace: Handle) -> bool;
    pub(crate) fn manxflow_trace_step(trace: Handle, index: usize) -> *const c_char;
    pub(crate) fn manxflow_submit(
        flow: Handle,
        trace: Handle,
        request: *const Request,
        error: *mut Error,
    ) -> c_int;
    pub(crate) fn manxflow_run(
        flow: Handle,
        trace: Handle,
        request: *const Request,
        error: *mut Error,
    ) -> *mut Outcome;
    pub(crate) fn manxflow_wait(flow: Handle, queue: u32, timeout_ms: c_int) -> *mut Outcome;
    pub(crate) fn manxflow_queue_fd(flow: Handle, queue: u32) -> c_int;
    pub(crate) fn manxflow_release(outcome: *mut Outcome);
    pub(crate) fn manxflow_serve(
        flow: Handle,
        socket: c_int,
        framing: c_int,
        trace: Handle,
        tenant: u32,
        error: *mut Error,
    ) -> c_int;
    pub(crate) fn manxflow_connect(
        flow: Handle,
        name: *const c_char,
        socket: c_int,
        framing: c_int,
        error: *mut Error,
    ) -> c_int;
    pub(crate) fn manxflow_serve_port(
        flow: Handle,
        port: u16,
        trace: Handle,
        tenant: u32,
        error: *mut Error,
    ) -> c_int;
    pub(crate) fn manxflow_get(outcome: *const Outcome, path: *const c_char) -> Value;
    pub(crate) fn manxflow_next(items: *mut Value, key: *mut Value, item: *mut Value) -> bool;
    pub(crate) fn manxflow_builder_new() -> Handle;
    pub(crate) fn manxflow_builder_free(builder: Handle);
    pub(crate) fn manxflow_put(builder: Handle, key: *const c_char, value: Value);
    pub(crate) fn manxflow_begin(builder: Handle, key: *const c_char, kind: c_int);
    pub(crate) fn manxflow_end(builder: Handle);
    pub(crate) fn manxflow_finish(builder: Handle, request: *mut Request) -> bool;
}
