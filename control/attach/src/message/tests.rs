//! The ABI version: the handshake checks it, and it changes whenever the ABI does.

use rnic_config::Config;
use rnic_node::Node;

use super::*;
use crate::socket;

#[test]
fn client_of_another_abi_version_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let mut config = Config::default();
    config.attach.socket = Some(directory.path().join("rnic.sock"));
    let node = Node::open(&config).unwrap();
    let server = crate::serve(&node).unwrap();
    for abi_version in ["0.1.0".to_owned(), (ABI_VERSION + 1).to_string()] {
        let stream = socket::connect(server.socket()).unwrap();
        let purpose = Purpose::Use("test".into());
        let hello = Hello {
            abi_version,
            purpose,
        };
        wire::send(&stream, &hello, &[]).unwrap();
        let reply = wire::receive::<HelloReply>(&stream, wire::MAX_SERVER_MESSAGE_LEN).unwrap();
        assert_eq!(
            reply.message,
            Err(Refusal::Version(ABI_VERSION.to_string()))
        );
        assert!(reply.descriptors.is_empty());
    }
}

#[test]
fn refusal_names_both_abi_versions() {
    let message = Refusal::Version("0.1.0".into()).to_string();
    let expected = format!("its ABI version is 0.1.0, and this program's is {ABI_VERSION};");
    assert!(message.starts_with(&expected), "{message}");
}

/// Every release has to decode these two messages.
#[test]
fn hello_and_version_refusal_keep_their_encoding() {
    let hello = Hello {
        abi_version: "7".into(),
        purpose: Purpose::Use("a".into()),
    };
    assert_eq!(wire::encode(&hello).unwrap(), b"\x05\0\0\0\x017\0\x01a");
    let refusal = HelloReply::Err(Refusal::Version("7".into()));
    assert_eq!(wire::encode(&refusal).unwrap(), b"\x04\0\0\0\x01\0\x017");
}
