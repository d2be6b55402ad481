// Package jobs holds the argument types that the worker and the Go examples share.
package jobs

type Args interface{ Kind() string }

// All is what the worker registers.
var All = []Args{SendEmail{}, Resize{}}

type SendEmail struct {
	To      string `json:"to"`
	Subject string `json:"subject"`
}

func (SendEmail) Kind() string { return "send-email" }

type Resize struct {
	Width int `json:"width"`
}

func (Resize) Kind() string { return "resize" }
