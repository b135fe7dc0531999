//! Passes an open file with a request, so that the server needs neither the client's permissions
//! nor its paths.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// Sends `file` with the first bytes that are written.
pub struct DescriptorWriter<'a> {
    pub stream: &'a UnixStream,
    pub file: Option<&'a File>,
}

impl Write for DescriptorWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(file) = self.file else { return self.stream.write(bytes) };
        let (descriptors, mut ancillary_space) =
            ([file.as_fd()], [MaybeUninit::uninit(); ANCILLARY_BYTES]);
        let mut control = SendAncillaryBuffer::new(&mut ancillary_space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let bytes = [IoSlice::new(bytes)];
        let sent = net::sendmsg(self.stream, &bytes, &mut control, SendFlags::NOSIGNAL)?;
        self.file = None;
        Ok(sent)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Stores the most recently received descriptor in `file`, and closes any earlier one.
pub struct DescriptorReader<'a> {
    pub stream: &'a UnixStream,
    pub file: Option<File>,
}

impl Read for DescriptorReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut ancillary_space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut ancillary_space);
        let buffers = &mut [IoSliceMut::new(buffer)];
        let received = net::recvmsg(self.stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.file = descriptors.last().map(File::from);
            }
        }
        Ok(received.bytes)
    }
}
