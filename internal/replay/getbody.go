package replay

import (
	"io"
	"net/http"
	"sync/atomic"
)

// A getBodySource returns req.Body for the first attempt, and calls req.GetBody for each
// later one.
type getBodySource struct {
	req         *http.Request
	isBodyTaken atomic.Bool // req.Body has been returned by open or closed by release
	verifier    verifier
}

func (s *getBodySource) open() (io.ReadCloser, error) {
	if s.takeBody() {
		return s.verifier.wrapReader(s.req.Body), nil
	}
	reader, err := s.req.GetBody()
	if err != nil {
		return nil, err
	}
	return s.verifier.wrapReader(reader), nil
}

func (s *getBodySource) release() {
	if s.takeBody() {
		s.req.Body.Close()
	}
}

// takeBody returns true on its first call only. That caller must see that req.Body is closed.
func (s *getBodySource) takeBody() bool { return !s.isBodyTaken.Swap(true) }
