//! The generic netlink commands of the kernel's NBD driver, from linux/nbd-netlink.h.
//!
//! The commands use neli's plain socket, because its router starts a thread.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd};

use neli::consts::genl::{CtrlAttr, CtrlCmd};
use neli::consts::nl::{GenlId, NlmF};
use neli::consts::socket::NlFamily;
use neli::genl::{AttrTypeBuilder, Genlmsghdr, GenlmsghdrBuilder, Nlattr, NlattrBuilder};
use neli::nl::{NlPayload, NlmsghdrBuilder};
use neli::socket::synchronous::NlSocketHandle;
use neli::types::Buffer;
use neli::utils::Groups;
use neli::{FromBytes, Size, ToBytes};
use sluicebox_nbd::client::SimpleExport;

const FAMILY_NAME: &str = "nbd";
const VERSION: u8 = 1;

const CMD_CONNECT: u8 = 1;
const CMD_DISCONNECT: u8 = 2;
const CMD_RECONFIGURE: u8 = 3;

const ATTR_INDEX: u16 = 1;
const ATTR_SIZE_BYTES: u16 = 2;
const ATTR_BLOCK_SIZE_BYTES: u16 = 3;
const ATTR_SERVER_FLAGS: u16 = 5;
const ATTR_SOCKETS: u16 = 7;
const ATTR_BACKEND_IDENTIFIER: u16 = 10;
const SOCK_ITEM: u16 = 1;
const SOCK_FD: u16 = 1;

type Attribute = Nlattr<u16, Buffer>;
type Message = Genlmsghdr<u8, u16>;

/// Connects a free device to `socket`, which is in the transmission phase. Returns its index.
///
/// With one socket and no `NBD_ATTR_TIMEOUT`, the driver neither resends nor fails a slow request.
/// Linux before 5.14 ignores `backend`.
pub fn connect(
    socket: BorrowedFd,
    export: SimpleExport,
    block_size: u32,
    backend: Option<&str>,
) -> io::Result<u32> {
    let item = nest_attribute(SOCK_ITEM, &build_attribute(SOCK_FD, socket.as_raw_fd())?)?;
    let mut attributes = vec![
        build_attribute(ATTR_SIZE_BYTES, export.size)?,
        build_attribute(ATTR_BLOCK_SIZE_BYTES, u64::from(block_size))?,
        build_attribute(ATTR_SERVER_FLAGS, u64::from(export.flags))?,
        nest_attribute(ATTR_SOCKETS, &item)?,
    ];
    attributes.extend(build_backend_attribute(backend)?);
    read_attribute(send_command(CMD_CONNECT, attributes)?, ATTR_INDEX)
}

/// Sets the size of a device. The driver requires the `backend` that the device was connected with.
pub fn resize(index: u32, size: u64, backend: Option<&str>) -> io::Result<()> {
    let mut attributes =
        vec![build_attribute(ATTR_INDEX, index)?, build_attribute(ATTR_SIZE_BYTES, size)?];
    attributes.extend(build_backend_attribute(backend)?);
    send_command(CMD_RECONFIGURE, attributes).map(drop)
}

/// Sends `NBD_CMD_DISC` and shuts the socket down. The device is free after its last close.
pub fn disconnect(index: u32) -> io::Result<()> {
    send_command(CMD_DISCONNECT, vec![build_attribute(ATTR_INDEX, index)?]).map(drop)
}

fn send_command(command: u8, attributes: Vec<Attribute>) -> io::Result<Option<Message>> {
    let socket = NlSocketHandle::connect(NlFamily::Generic, None, Groups::empty())
        .map_err(io::Error::other)?;
    let family_id = resolve_family(&socket).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            io::Error::other("this network namespace has no netlink family \"nbd\"")
        }
        _ => error,
    })?;
    send_request(&socket, family_id, command, attributes)
}

fn resolve_family(socket: &NlSocketHandle) -> io::Result<u16> {
    let name = build_attribute(CtrlAttr::FamilyName.into(), FAMILY_NAME)?;
    let reply = send_request(socket, GenlId::Ctrl.into(), CtrlCmd::Getfamily.into(), vec![name])?;
    read_attribute(reply, CtrlAttr::FamilyId.into())
}

/// Waits for the acknowledgement, and returns the reply that precedes it, if there is one.
fn send_request(
    socket: &NlSocketHandle,
    family_id: u16,
    command: u8,
    attributes: Vec<Attribute>,
) -> io::Result<Option<Message>> {
    let message = GenlmsghdrBuilder::default()
        .cmd(command)
        .version(VERSION)
        .attrs(attributes.into_iter().collect())
        .build()
        .map_err(io::Error::other)?;
    let request = NlmsghdrBuilder::default()
        .nl_type(family_id)
        .nl_flags(NlmF::REQUEST | NlmF::ACK)
        .nl_payload(NlPayload::Payload(message))
        .build()
        .map_err(io::Error::other)?;
    socket.send(&request).map_err(io::Error::other)?;

    let mut reply = None;
    loop {
        let (responses, _) = socket.recv::<u16, Message>().map_err(io::Error::other)?;
        for response in responses {
            match response.map_err(io::Error::other)?.nl_payload() {
                NlPayload::Payload(message) => reply = Some(message.clone()),
                NlPayload::Err(error) => return Err(io::Error::from_raw_os_error(-error.error())),
                NlPayload::Ack(_) | NlPayload::DumpExtAck(_) | NlPayload::Empty => {
                    return Ok(reply);
                }
            }
        }
    }
}

fn build_attribute(kind: u16, payload: impl Size + ToBytes) -> io::Result<Attribute> {
    let kind = AttrTypeBuilder::default().nla_type(kind).build().map_err(io::Error::other)?;
    NlattrBuilder::default().nla_type(kind).nla_payload(payload).build().map_err(io::Error::other)
}

fn build_backend_attribute(backend: Option<&str>) -> io::Result<Option<Attribute>> {
    backend.map(|backend| build_attribute(ATTR_BACKEND_IDENTIFIER, backend)).transpose()
}

fn nest_attribute(kind: u16, inner: &Attribute) -> io::Result<Attribute> {
    build_attribute(kind, ())?.nest(inner).map_err(io::Error::other)
}

fn read_attribute<T: FromBytes>(reply: Option<Message>, kind: u16) -> io::Result<T> {
    let reply = reply.ok_or_else(|| io::Error::other("the kernel sent no netlink reply"))?;
    reply.attrs().get_attr_handle().get_attr_payload_as(kind).map_err(io::Error::other)
}
