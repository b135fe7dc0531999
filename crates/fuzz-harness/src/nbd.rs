//! Invariants of the NBD server's parsers, for any bytes that a client sends.

use sluicebox_nbd::protocol::{
    ClientFlags, ClientOption, Command, OptionHeader, Request, TransmissionParams,
};

/// Asserts that a request which is valid under `params` is in bounds and permitted.
pub fn check_request(bytes: &[u8; Request::SIZE], params: TransmissionParams) {
    let Ok(request) = Request::parse(bytes) else { return };
    let Request { cookie, offset, length, command, .. } = request;
    let fields: [&[u8]; 3] = [&cookie.to_be_bytes(), &offset.to_be_bytes(), &length.to_be_bytes()];
    assert_eq!(fields.concat(), bytes[8..]);

    if request.validate(params).is_ok() && !matches!(command, Command::Flush | Command::Disconnect)
    {
        let [flags, code] =
            [4, 6].map(|index| u16::from_be_bytes([bytes[index], bytes[index + 1]]));
        assert!(code < 8 && flags < 32);
        assert!(u128::from(offset) + u128::from(length) <= u128::from(params.size));
        assert!(!(params.read_only && [1, 4, 6].contains(&code)));
        assert!(code > 1 || length <= 64 << 20);
    }
}

/// Parses `stream` as client flags followed by options, and checks each option.
pub fn check_handshake(stream: &[u8]) {
    let Some((flags, mut stream)) = stream.split_first_chunk() else { return };
    let _ = ClientFlags::parse(u32::from_be_bytes(*flags));
    while let Some((header, rest)) = stream.split_first_chunk()
        && let Ok(header) = OptionHeader::parse(header)
        && let Some((data, rest)) = rest.split_at_checked(header.length as usize)
    {
        check_option(header.code, data);
        stream = rest;
    }
}

/// Asserts that an export name which is parsed from the option `code` is the name in `data`.
pub fn check_option(code: u32, data: &[u8]) {
    match ClientOption::parse(code, data) {
        Ok(ClientOption::Info { name, .. } | ClientOption::MetaContext { name, .. }) => {
            assert!(data.starts_with(&encode_string(name)));
        }
        Ok(ClientOption::ExportName(name)) => assert_eq!(name.as_bytes(), data),
        Ok(ClientOption::List | ClientOption::StartTls | ClientOption::StructuredReply) => {
            assert!(data.is_empty())
        }
        Ok(ClientOption::Abort) | Err(_) => {}
    }
}

/// Returns `text` with the 32-bit length prefix that options use.
pub fn encode_string(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}
