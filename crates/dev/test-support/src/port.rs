use std::{
    net::{Ipv4Addr, TcpListener, UdpSocket},
    ops::Range,
};

const NUMBERS: Range<u16> = 12_000..32_000;

/// A loopback TCP port that stays ours while its server is down.
///
/// It lies below the range that the kernel hands to outgoing connections, and other rigs, in any process, pass it
/// over because they cannot bind the UDP port of the same number.
pub(crate) struct Port {
    pub(crate) number: u16,
    _claims: Vec<UdpSocket>,
}

impl Port {
    pub(crate) fn reserve() -> Self {
        Self::reserve_with_offsets(&[0])
    }

    /// Reserves the port at each of `offsets` from `number`.
    pub(crate) fn reserve_with_offsets(offsets: &[u16]) -> Self {
        let claim_one = |number| {
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(claim)
        };
        let claim_all = |number| {
            let claims = offsets.iter().map(|offset| claim_one(number + offset)).collect::<Option<_>>()?;
            Some(Self { number, _claims: claims })
        };
        let numbers = NUMBERS.start..NUMBERS.end - offsets.iter().max().unwrap_or(&0);
        (0..1000).find_map(|_| claim_all(fastrand::u16(numbers.clone()))).expect("no loopback port is free")
    }
}
