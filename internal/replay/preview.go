package replay

import (
	"context"
	"io"
)

// A Preview reads the body before an attempt without consuming it, for example to sign
// or fingerprint it. It must be closed before [Body.Attach] is called.
type Preview struct {
	body       *Body
	ctx        context.Context
	lastReader io.Closer
}

// Preview returns a Preview of b. ctx cancels its wait for an earlier upload to end.
func (b *Body) Preview(ctx context.Context) *Preview { return &Preview{body: b, ctx: ctx} }

// Open returns a reader from the start of the body. It closes the previous reader,
// because the two may share an offset.
func (p *Preview) Open() (io.ReadCloser, error) {
	p.Close()
	reader, err := p.body.openPreviewReader(p.ctx)
	if err != nil {
		return nil, err
	}
	p.lastReader = reader
	return reader, nil
}

// OpenLazily returns a reader that calls Open on its first Read.
func (p *Preview) OpenLazily() io.ReadCloser { return io.NopCloser(&lazyReader{open: p.Open}) }

// Close closes the most recent reader, if there is one.
func (p *Preview) Close() {
	if p.lastReader != nil {
		p.lastReader.Close()
	}
}

// A lazyReader opens its underlying reader on the first Read.
type lazyReader struct {
	open   func() (io.ReadCloser, error)
	reader io.Reader
}

func (r *lazyReader) Read(p []byte) (int, error) {
	if r.reader == nil {
		reader, err := r.open()
		if err != nil {
			return 0, err
		}
		r.reader = reader
	}
	return r.reader.Read(p)
}
