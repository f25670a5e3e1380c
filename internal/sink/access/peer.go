package access

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

var errNoLocalPeer = errors.New("no process on this host has the client's socket open")

// socketID is struct inet_diag_sockid of linux/inet_diag.h. Ports are big-endian.
type socketID struct {
	SourcePort, DestinationPort [2]byte
	Source, Destination         [16]byte
	Interface                   uint32
	Cookie                      [2]uint32
}

// diagRequest is a netlink header and struct inet_diag_req_v2.
type diagRequest struct {
	Header                          unix.NlMsghdr
	Family, Protocol, Extensions, _ uint8
	States                          uint32
	ID                              socketID
}

// diagResponse is a netlink header and struct inet_diag_msg.
type diagResponse struct {
	Header                                     unix.NlMsghdr
	Family, State, Timer, Retransmits          uint8
	ID                                         socketID
	Expires, ReadQueue, WriteQueue, UID, Inode uint32
}

// findPeerUID returns the owner of the TCP socket that is connected from client to server. TCP has
// no SO_PEERCRED, so it asks sock_diag(7), which needs no privilege.
func findPeerUID(client, server netip.AddrPort) (uint32, error) {
	const noCookie = ^uint32(0)
	request := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, ID: socketID{Cookie: [2]uint32{noCookie, noCookie}}}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	if client.Addr().Unmap().Is4() {
		request.Family = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request.ID.SourcePort[:], client.Port())
	binary.BigEndian.PutUint16(request.ID.DestinationPort[:], server.Port())
	copy(request.ID.Source[:], client.Addr().Unmap().AsSlice())
	copy(request.ID.Destination[:], server.Addr().Unmap().AsSlice())

	response, err := querySocket(request)
	if err != nil {
		return 0, fmt.Errorf("query sock_diag: %w", err)
	}
	// Without a match the kernel returns an error, or a listener on the client's port. A socket that
	// its process has closed has no inode, and may be reported with UID 0.
	if response.Header.Type != unix.SOCK_DIAG_BY_FAMILY || response.ID.DestinationPort != request.ID.DestinationPort || response.Inode == 0 {
		return 0, errNoLocalPeer
	}
	return response.UID, nil
}

func querySocket(request diagRequest) (response diagResponse, err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return response, err
	}
	defer unix.Close(fd)
	message, err := binary.Append(nil, binary.NativeEndian, request)
	if err != nil {
		return response, err
	}
	if _, err := unix.Write(fd, message); err != nil {
		return response, err
	}
	// The kernel has queued its response before the write returns. Attributes beyond the buffer are discarded.
	message = make([]byte, binary.Size(response))
	if _, _, err := unix.Recvfrom(fd, message, unix.MSG_DONTWAIT); err != nil {
		return response, err
	}
	_, err = binary.Decode(message, binary.NativeEndian, &response)
	return response, err
}
