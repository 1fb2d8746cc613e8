use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use manx_flow::{Flow, Framing, Request, Status, Value};

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(10));

fn queueing() -> Flow {
    Flow::open(&["inline_bytes=0", "workers=2", "devices=none"]).unwrap()
}

#[test]
fn every_kind_of_value_comes_back_as_it_went() {
    let items = vec![Value::Null, Value::Bool(true), Value::Int(-3), Value::Uint(u64::MAX)];
    let value = Value::Map(vec![
        ("list", Value::List(items)),
        ("real", Value::Real(0.5)),
        ("tëxt", Value::Text("ü")),
        ("bytes", Value::Bytes(&[0, 255])),
    ]);
    let (flow, message) = (queueing(), value.pack().unwrap());
    let request = Request { is_message: true, ..Request::default() };
    let copy = flow.find("copy").unwrap().run(&message, &request).unwrap();
    assert_eq!(copy.get(""), Some(value));
    assert_eq!((copy.get("list.2"), copy.get("list.9")), (Some(Value::Int(-3)), None));
}

#[test]
fn a_request_keeps_its_data_until_its_result_is_dropped() {
    let (flow, data) = (queueing(), Arc::<[u8]>::from(*b"text"));
    let request = Request { queue: 1, tenant: 3, ..Request::default() };
    flow.find("base64").unwrap().submit(Arc::clone(&data), &request, 9).unwrap();
    let output = flow.wait(1, TIMEOUT).unwrap();
    assert_eq!((output.data(), output.token(), output.tenant()), (&b"dGV4dA=="[..], Some(9), 3));
    assert_eq!(Arc::strong_count(&data), 2);
    drop(output);
    flow.set_limit(Some(3), 0).unwrap();
    let refusal = flow.find("copy").unwrap().submit(Arc::clone(&data), &request, 0).unwrap_err();
    assert_eq!((refusal.status, Arc::strong_count(&data)), (Status::Busy, 1));
}

#[test]
fn a_callback_gets_the_error_with_its_stage() {
    let (flow, (sender, errors)) = (queueing(), mpsc::channel());
    let tell = move |output: &manx_flow::Output<'_>| sender.send(output.check()).unwrap();
    flow.find("gunzip").unwrap().submit_then("plain", &Request::default(), tell).unwrap();
    let error = errors.recv().unwrap().unwrap_err();
    assert_eq!((error.status, error.text.contains("`gunzip`")), (Status::Corrupt, true));
}

#[test]
fn a_request_from_a_socket_is_answered_by_its_origin() {
    let (flow, (ours, mut theirs)) = (queueing(), UnixStream::pair().unwrap());
    if let Err(error) = flow.find("unbase64").unwrap().serve(ours, Framing::Length, 0) {
        return assert!(error.text.contains("io_uring"), "{error}");
    }
    theirs.write_all(b"\0\0\0\x04aGk=").unwrap();
    let call = flow.wait(0, TIMEOUT).unwrap();
    let request = Request { origin: call.origin(), ..Request::default() };
    flow.define("answer", &[&["send"]]).unwrap().run(call.data(), &request).unwrap();
    let mut reply = [0; 6];
    theirs.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"\0\0\0\x02hi");
}
